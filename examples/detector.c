/* The firmware's side of detector.py. Call ethosu_init() first. */
#include "shapes.h"

/* Takes interleaved RGB pixels, and reports each shape. Returns their number, or an error. */
int find_shapes(const uint8_t *pixels, void (*report)(const float box[4], float score, int shape))
{
    for (int i = 0; i < SHAPES_INPUT_IMAGE_COUNT; i++) {
        shapes_input_image()[i] = (int8_t)(pixels[i] - 128);
    }
    const int status = shapes_invoke();
    if (status != 0) {
        return status;
    }
    const int count = *shapes_output_boxes_count();
    for (int i = 0; i < count; i++) {
        report(shapes_output_boxes() + 4 * i, shapes_output_scores()[i], shapes_output_classes()[i]);
    }
    return count;
}
