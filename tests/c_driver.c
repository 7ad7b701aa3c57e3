/* Runs every image of a file through every entry point of every path, with one thread and with several, and writes
 * all results to standard output. Each array is exactly as long as the header says, so a sanitizer sees any overrun. */
#include <stdio.h>
#include <stdlib.h>

#include "head.h"

#define PUT(array, count) fwrite(array, sizeof *(array), count, stdout)

int main(int count, char **arguments) {
    const size_t images = (size_t)atoi(arguments[2]), size = HEAD_CHANNELS * HEAD_CELLS, cells = images * HEAD_LOCATIONS;
    float *features = malloc(images * size * 4);
    FILE *file = fopen(arguments[1], "rb");
    if (fread(features, 4, images * size, file) != images * size) return 1;
    fclose(file);
    for (int path = 0; path < HEAD_PATHS; path++) {
        for (size_t threads = 1; threads <= 5; threads += 4) {
            float *classes = calloc(cells, HEAD_CLASSES * 4), *boxes = calloc(cells, 16), *centres = calloc(cells, 4);
            float *extremes = malloc(images * 2 * HEAD_CHANNELS * 4);
            unsigned char *workspace = malloc(threads * HEAD_WORKSPACE + 1);
            head_runner runner;
            int present;
            head_init(&runner, workspace + 1, threads * HEAD_WORKSPACE);
            present = head_use_path(&runner, (head_path)path) == 0;
            if (count > 3) { /* this path alone, whatever the processor says */
                present = path == atoi(arguments[3]);
                runner.path = (head_path)path;
            }
            if (present) {
                fprintf(stderr, "%s\n", head_path_name(runner.path));
                head_run(&runner, features, images, classes, boxes, centres, extremes);
                PUT(classes, cells * HEAD_CLASSES), PUT(boxes, cells * 4), PUT(centres, cells);
                PUT(extremes, images * 2 * HEAD_CHANNELS);
            }
            for (size_t image = 0; present && image < images; image++) {
                const size_t n = HEAD_LOCATIONS;
                int32_t *a = calloc(n, HEAD_CLASSES * 4), *b = calloc(n, 16), *c = calloc(n, 4), exponent;
                head_input *input = malloc(size * sizeof *input);
                head_quantize(&runner, features + image * size, input, &exponent);
                PUT(&exponent, 1);
                for (size_t i = 0; i < size; i++) {
                    int32_t value = input[i] + head_input_offsets[i % HEAD_CHANNELS];
                    PUT(&value, 1);
                }
                head_run_integers(&runner, input, exponent, a, b, c);
                PUT(a, n * HEAD_CLASSES), PUT(b, n * 4), PUT(c, n);
                free(a), free(b), free(c), free(input);
            }
            head_close(&runner);
            free(classes), free(boxes), free(centres), free(extremes), free(workspace);
        }
    }
    free(features);
    return 0;
}
