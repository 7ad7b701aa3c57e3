"""Whether each target equals the integer head, and if not, where it first does not."""

from collections.abc import Sequence
from contextlib import closing

from hcompile.targets import get_target
from hcompile.targets.support import start
from hcompile.verify.backends import TARGET_OF, Backends
from hcompile.verify.comparison import INTEGER, Observation, count_mismatches
from hcompile.verify.divergence import first_divergence
from hcompile.verify.measurement import ImageSet
from hcompile.verify.report import Check

SECOND_SAMPLE = 2


def check_exactness(
    backends: Backends, name: str, observations: Sequence[Observation], images: ImageSet, is_small: bool
) -> tuple[int, Check]:
    counts = [each.mismatches for each in observations if each.mismatches is not None]
    mismatches, target = sum(counts), TARGET_OF[name]
    detail = f"{name} head: {mismatches} outputs differ from the integer head's in {len(counts)} images"
    if len(counts) < (total := len(images.rows)):
        detail += f" (a sample; give --heads {INTEGER},{name} for all {total})"
    backend, program = get_target(target), backends.model.program
    options = getattr(backend, "second_runtime", lambda _: None)(backends.options)
    if options and is_small:
        sample = images.batch(program, range(min(SECOND_SAMPLE, len(counts))))
        with closing(start(target, backends.folder(name), program.graph, options)) as second:
            on_second = count_mismatches(second(*sample), backends.head(INTEGER)(*sample))
        detail += f", and {on_second} in {len(sample[0])} images by {backend.runtime(options)}"
        mismatches += on_second
    if any(counts):
        position = next(k for k, count in enumerate(counts) if count)
        inputs = images.batch(program, [position])
        place = first_divergence(program.graph, target, backends.folder(name), inputs, backends.head(name)(*inputs))
        detail += f"; first in image {images.rows[position][0].name}, at {place}"
    return mismatches, Check(f"{name} equals integer", "fail" if mismatches else "pass", detail)
