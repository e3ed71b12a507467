/* The firmware's side of camera.py. Call ethosu_init() first. */
#include "scenes.h"

/* Your sensor's driver. It fills `frame` with interleaved BGR bytes, by DMA say. */
typedef void capture_function(uint8_t *frame, int bytes);

/* Returns how likely it is that the camera sees the flower, from 0 to 255, or the driver's error. */
int look_for_flower(capture_function *capture)
{
    capture(scenes_input_image(), SCENES_INPUT_IMAGE_COUNT);
    const int status = scenes_invoke();
    return status == 0 ? scenes_output_output()[1] : status;
}
