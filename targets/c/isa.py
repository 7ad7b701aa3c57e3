"""All that the kernels know of a processor: how each operation is written, and how many registers there are.

A number in an operation's name is the width of a lane. `load16_8` reads 8-bit elements into 16-bit lanes.
`dot8` adds four products of an unsigned byte and a signed one to each 32-bit lane, `dot16` two of 16 bits, and
`dot32` one. `dot8` may saturate beyond `ir.BYTE_PAIR_LIMIT` where there is an `exact_dot8`. Arithmetic wraps.
`pack32_16` saturates two vectors into one, in order, and `widen16_low` extends the first half of one. Bytes are
unsigned. The zips interleave within each 128 bits, but after `spread8` or `spread16` they make words in order.
`narrow` and `narrow_again`, where they exist, saturate four vectors into the bytes of one's words, less a low end each.
`evens` and `odds` take every other lane of two vectors. `pick` takes bytes from the 16 at an address, or 0 for -128.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np

from hcompile.compiler import ir


@dataclass(frozen=True, eq=False)
class Isa:
    name: str
    lanes: int  # of 32 bits
    vector: str
    floats: str
    templates: Mapping[str, str]
    tiles: Mapping[int, int]  # for a matrix product of so many vectors of outputs: the locations that fit beside them
    piece: str = "__m128i"  # the type of 16 bytes
    byte_shift: int = 0  # taken from every byte that enters a product

    def __call__(self, operation: str, *operands: object) -> str:
        return self.templates[operation].format(*operands)

    def shift_of(self, bits: int) -> int:
        """What is taken from an operand of that width as it enters a product."""
        return self.byte_shift if bits == 8 else 0

    def dot(self, bits: int, weight: np.ndarray) -> str:
        """The fastest product that is exact for these weights, which lie in words along each row."""
        saturates = bits == 8 and "exact_dot8" in self.templates and ir.largest_pair(weight) > ir.BYTE_PAIR_LIMIT
        return "exact_dot8" if saturates else f"dot{bits}"

    @property
    def prefix(self) -> str:
        return f"static {self.name.upper()}_CODE"


def _x86(width: int) -> dict[str, str]:
    mm, si = f"_mm{width}", f"si{width}"
    load = {size: f"_mm{size}_loadu_si{size}((const void *)({{0}}))" for size in (256, 512)}
    load |= {128: "_mm_loadu_si128((const void *)({0}))", 64: "_mm_loadl_epi64((const void *)({0}))"}
    store = f"{mm}_storeu_{si}((void *)({{0}}), {{1}})"
    everywhere = "_mm512_broadcast_i32x4({})" if width == 512 else "_mm256_broadcastsi128_si256({})"
    lows = everywhere.format(load[128].format("{2}"))
    order = everywhere.format("_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)")
    templates = {
        "narrow": f"{mm}_subs_epi16({mm}_packs_epi32({{0}}, {{1}}), {lows})",
        "narrow_again": f"{mm}_shuffle_epi8({mm}_packus_epi16({{0}}, {{1}}), {order})",
        "load16_8": f"{mm}_cvtepu8_epi16({load[width // 2]})",
        "load32_8": f"{mm}_cvtepu8_epi32({load[width // 4]})",
        "load32_16": f"{mm}_cvtepi16_epi32({load[width // 2]})",
        "and": f"{mm}_and_{si}({{0}}, {{1}})",
        "xor": f"{mm}_xor_{si}({{0}}, {{1}})",
        "shift_left": f"{mm}_slli_epi32({{0}}, {{1}})",
        "max_unsigned": f"{mm}_max_epu32({{0}}, {{1}})",
        "zip_low": f"{mm}_unpacklo_epi32({{0}}, {{1}})",
        "zip_high": f"{mm}_unpackhi_epi32({{0}}, {{1}})",
        "total": f"total{width}({{0}})",
        "dot32": f"{mm}_add_epi32({{0}}, {mm}_mullo_epi32({{1}}, {{2}}))",
        "float_load": f"{mm}_loadu_ps({{0}})",
        "float_store": f"{mm}_storeu_ps({{0}}, {{1}})",
        "float_splat": f"{mm}_set1_ps({{0}})",
        "float_bits": f"{mm}_castps_{si}({{0}})",
        "float_round": f"{mm}_cvtps_epi32({{0}})",
        "float_from": f"{mm}_cvtepi32_ps({{0}})",
        "largest": f"largest{width}({{0}})",
        "load8_8": load[width],
        "load_parts": f"load_parts{width}({{0}}, {{1}})",
        "load_half": f"{mm}_castsi{width // 2}_{si}({load[width // 2]})",
        "add8": f"{mm}_add_epi8({{0}}, {{1}})",
        "min8": f"{mm}_min_epu8({{0}}, {{1}})",
        "max8": f"{mm}_max_epu8({{0}}, {{1}})",
        "splat8": f"{mm}_set1_epi8((char)({{0}}))",
        "operand8": "{0}",
        "mul_high16": f"{mm}_mulhrs_epi16({{0}}, {{1}})",
        "load_piece": load[128],
        "store_piece": "_mm_storeu_si128((void *)({0}), {1})",
        "or_piece": "_mm_or_si128({0}, {1})",
        "pick": f"_mm_shuffle_epi8({load[128]}, {{1}})",
    }

    def permuted(vector: str, words: np.ndarray) -> str:
        index = f"{mm}_setr_epi32({', '.join(map(str, words.ravel()))})"
        if width == 512:
            return f"_mm512_permutexvar_epi32({index}, {vector})"
        return f"_mm256_permutevar8x32_epi32({vector}, {index})"

    # Packing works within each 128 bits, and leaves the words of its operands interleaved.
    words = np.arange(width // 32)
    halves, quarters = words.reshape(-1, 2, 2).swapaxes(0, 1), words.reshape(-1, 4).T
    templates["pack32_16"] = permuted(f"{mm}_packs_epi32({{0}}, {{1}})", halves)
    templates["pack16_8"] = permuted(f"{mm}_packus_epi16({{0}}, {{1}})", halves)
    both = f"{mm}_packus_epi16({mm}_packs_epi32({{0}}, {{1}}), {mm}_packs_epi32({{2}}, {{3}}))"
    templates |= {"pack32_8": permuted(both, quarters), "spread8": permuted("{0}", words.reshape(4, -1).T)}
    templates["spread16"] = permuted("{0}", words.reshape(2, -1, 2).swapaxes(0, 1))
    for half, theirs in {"low": "lo", "high": "hi"}.items():
        taken = f"{half.upper()}{width // 2}({{0}})"
        templates[f"widen8_{half}"] = f"{mm}_cvtepu8_epi16({taken})"
        templates[f"widen16_{half}"] = f"{mm}_cvtepi16_epi32({taken})"
        templates |= {f"zip{bits}_{half}": f"{mm}_unpack{theirs}_epi{bits}({{0}}, {{1}})" for bits in (8, 16)}
    templates |= {f"float_{name}": f"{mm}_{name}_ps({{0}}, {{1}})" for name in ("mul", "div", "min", "max")}
    for bits in (16, 32):
        binary = {"add": "add", "sub": "sub", "mul": "mullo", "min": "min", "max": "max", "shift": "srai"}
        templates |= {f"{ours}{bits}": f"{mm}_{name}_epi{bits}({{0}}, {{1}})" for ours, name in binary.items()}
        templates[f"abs{bits}"] = f"{mm}_abs_epi{bits}({{0}})"
        templates[f"splat{bits}"] = f"{mm}_set1_epi{bits}((int{bits}_t)({{0}}))"
        templates |= {f"load{bits}_{bits}": load[width], f"store{bits}_{bits}": store}
    # A count in a register of its own would make the shift compete with the products.
    for bits in (32, 16)[: width // 256]:
        templates[f"shift{bits}"] = f"{mm}_srav_epi{bits}({{0}}, {mm}_set1_epi{bits}((int{bits}_t)({{1}})))"
    for bits in (8, 16, 32):
        templates |= {f"weights{bits}": load[width], f"operands{bits}": load[width]}
        templates[f"repeat{bits}"] = f"{mm}_set1_epi32(word({{0}}))"
    return templates


_AVX512 = _x86(512) | {
    "store_half": "_mm256_storeu_si256((void *)({0}), LOW256({1}))",
    "evens": f"_mm512_permutex2var_epi32({{0}}, _mm512_setr_epi32{tuple(range(0, 32, 2))}, {{1}})",
    "odds": f"_mm512_permutex2var_epi32({{0}}, _mm512_setr_epi32{tuple(range(1, 32, 2))}, {{1}})",
    "permute16": "_mm512_permutex2var_epi16({1}, {0}, {2})",
    "permute32": "_mm512_maskz_permutex2var_epi16(0x55555555, {1}, {0}, {2})",
    "choose16": "_mm512_mask_blend_epi16(_mm512_test_epi16_mask({0}, _mm512_set1_epi16({1})), {2}, {3})",
    "store_part": "_mm_storeu_si128((void *)({0}), _mm512_extracti32x4_epi32({1}, {2}))",
    "lookup": "_mm512_i32gather_epi32({1}, {0}, 4)",
    "dot8": "vpdpbusd512({0}, {1}, {2})",
    "dot16": "vpdpwssd512({0}, {1}, {2})",
}
_AVX2 = _x86(256) | {
    "store_half": "_mm_storeu_si128((void *)({0}), LOW128({1}))",
    "evens": "EVERY_OTHER({0}, {1}, 0x88)",
    "odds": "EVERY_OTHER({0}, {1}, 0xdd)",
    "store_part": "_mm_storeu_si128((void *)({0}), _mm256_extracti128_si256({1}, {2}))",
    "lookup": "_mm256_i32gather_epi32((const int *){0}, {1}, 4)",
    "dot8": "_mm256_add_epi32({0}, _mm256_madd_epi16(_mm256_maddubs_epi16({1}, {2}), _mm256_set1_epi16(1)))",
    "dot16": "_mm256_add_epi32({0}, _mm256_madd_epi16({1}, {2}))",
}
_AVX_VNNI = _AVX2 | {"dot8": "vpdpbusd256({0}, {1}, {2})", "dot16": "vpdpwssd256({0}, {1}, {2})"}
_AVX2 |= {"exact_dot8": "exact_dot256({0}, {1}, {2})"}


def _arm() -> dict[str, str]:
    """Every vector is held as four 32-bit lanes; casts between vectors of one size keep the bits."""
    whole = "(int32x4_t)vld1q_u8((const void *)({0}))"
    templates = {
        "load16_8": "(int32x4_t)vmovl_u8(vld1_u8({0}))",
        "load32_8": "(int32x4_t)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_s32(word({0})))))",
        "load32_16": "vmovl_s16(vld1_s16({0}))",
        "load8_8": whole,
        "load_parts": whole,
        "pack32_16": "(int32x4_t)vcombine_s16(vqmovn_s32({0}), vqmovn_s32({1}))",
        "pack16_8": "(int32x4_t)vcombine_u8(vqmovun_s16((int16x8_t){0}), vqmovun_s16((int16x8_t){1}))",
        "widen8_low": "(int32x4_t)vmovl_u8(vget_low_u8((uint8x16_t){0}))",
        "widen8_high": "(int32x4_t)vmovl_high_u8((uint8x16_t){0})",
        "widen16_low": "vmovl_s16(vget_low_s16((int16x8_t){0}))",
        "widen16_high": "vmovl_high_s16((int16x8_t){0})",
        "splat8": "(int32x4_t)vdupq_n_u8((uint8_t)({0}))",
        "operand8": "signed_bytes({0})",
        "spread8": "{0}",
        "spread16": "{0}",
        "mul_high16": "(int32x4_t)vqrdmulhq_s16((int16x8_t){0}, (int16x8_t){1})",
        "evens": "vuzp1q_s32({0}, {1})",
        "odds": "vuzp2q_s32({0}, {1})",
        "largest": "vmaxvq_s32({0})",
        "load_piece": whole,
        "or_piece": "vorrq_s32({0}, {1})",
        "pick": "(int32x4_t)vqtbl1q_u8(vld1q_u8((const void *)({0})), (uint8x16_t){1})",
        "and": "vandq_s32({0}, {1})",
        "xor": "veorq_s32({0}, {1})",
        "shift_left": "vshlq_n_s32({0}, {1})",
        "max_unsigned": "(int32x4_t)vmaxq_u32((uint32x4_t){0}, (uint32x4_t){1})",
        "zip_low": "vzip1q_s32({0}, {1})",
        "zip_high": "vzip2q_s32({0}, {1})",
        "total": "vaddvq_s32({0})",
        "lookup": "lookup128({0}, {1})",
        "dot8": "vdotq_s32({0}, (int8x16_t){1}, (int8x16_t){2})",
        "dot16": "dot_pairs({0}, {1}, {2})",
        "dot32": "vmlaq_s32({0}, {1}, {2})",
        "float_load": "vld1q_f32({0})",
        "float_store": "vst1q_f32({0}, {1})",
        "float_splat": "vdupq_n_f32({0})",
        "float_bits": "(int32x4_t){0}",
        "float_round": "vcvtnq_s32_f32({0})",
        "float_from": "vcvtq_f32_s32({0})",
    }
    templates |= {f"float_{name}": f"v{name}q_f32({{0}}, {{1}})" for name in ("mul", "div", "min", "max")}
    stores = ("store16_16", "store32_32", "store_part", "store_piece")
    templates |= dict.fromkeys(stores, "vst1q_u8((void *)({0}), (uint8x16_t){1})")
    for name in ("add", "min", "max"):
        templates[f"{name}8"] = f"(int32x4_t)v{name}q_u8((uint8x16_t){{0}}, (uint8x16_t){{1}})"
    for (half, number), bits in product({"low": 1, "high": 2}.items(), (8, 16)):
        lanes = f"(uint{bits}x{128 // bits}_t)"
        templates[f"zip{bits}_{half}"] = f"(int32x4_t)vzip{number}q_u{bits}({lanes}{{0}}, {lanes}{{1}})"
    for bits in (16, 32):
        for name, sign in {"add": "u", "sub": "u", "mul": "u", "min": "s", "max": "s"}.items():
            lanes = f"({'uint' if sign == 'u' else 'int'}{bits}x{128 // bits}_t)"
            templates[f"{name}{bits}"] = f"(int32x4_t)v{name}q_{sign}{bits}({lanes}{{0}}, {lanes}{{1}})"
        templates[f"shift{bits}"] = f"(int32x4_t)((int{bits}x{128 // bits}_t){{0}} >> ({{1}}))"
        templates[f"abs{bits}"] = f"(int32x4_t)vabsq_s{bits}((int{bits}x{128 // bits}_t){{0}})"
        templates[f"splat{bits}"] = f"(int32x4_t)vdupq_n_s{bits}((int{bits}_t)({{0}}))"
        templates[f"load{bits}_{bits}"] = whole
    for bits in (8, 16, 32):
        signed = "signed_bytes({})" if bits == 8 else "{}"  # the product is of two signed bytes
        templates |= {f"weights{bits}": whole, f"operands{bits}": signed.format(whole)}
        templates[f"repeat{bits}"] = signed.format("vdupq_n_s32(word({0}))")
    return templates


def _portable() -> dict[str, str]:
    """One lane. An operand of a product is a pointer to its four bytes."""
    templates = {f"{name}32": f"{name}32({{0}}, {{1}})" for name in ("add", "sub", "mul", "min", "max")}
    templates |= {"shift32": "({0} >> {1})", "splat32": "{0}", "and": "({0} & {1})", "total": "{0}"}
    templates |= {"largest": "{0}", "abs32": "max32({0}, -{0})"}
    templates |= {"lookup": "{0}[{1}]", "float_mul": "{0} * {1}", "float_div": "{0} / {1}", "float_from": "(float){0}"}
    templates |= {"float_load": "*({0})", "float_store": "*({0}) = {1}", "float_splat": "{0}"}
    templates |= {"float_bits": "float_bits({0})", "float_round": "float_round({0})"}
    templates |= {"float_min": "float_min({0}, {1})", "float_max": "float_max({0}, {1})"}
    templates["max_unsigned"] = "max_unsigned({0}, {1})"
    for bits, element in {8: "uint8_t", 16: "int16_t", 32: "int32_t"}.items():
        templates |= {f"load32_{bits}": "*({0})", f"store32_{bits}": f"*({{0}}) = ({element})({{1}})"}
        templates |= {f"{name}{bits}": "{0}" for name in ("weights", "operands", "repeat")}
        templates[f"dot{bits}"] = f"dot{bits}({{0}}, {{1}}, {{2}})"
    return templates


PORTABLE = Isa("portable", 1, "int32_t", "float", _portable(), {4: 2})
ISAS = (  # the slowest first
    PORTABLE,
    Isa("arm_dot", 4, "int32x4_t", "float32x4_t", _arm(), {4: 6}, "int32x4_t", byte_shift=128),
    Isa("avx2", 8, "__m256i", "__m256", _AVX2, {2: 4}),
    Isa("avx_vnni", 8, "__m256i", "__m256", _AVX_VNNI, {2: 6}),
    Isa("avx512_vnni", 16, "__m512i", "__m512", _AVX512, {1: 12, 2: 12, 3: 8, 4: 6}),
)
