/* The firmware's side of keyword_spotter.py. Call ethosu_init() first. */
#include "spotter.h"

/* Call this after a gap in the sound, so that the model forgets what came before. */
void start_listening(void)
{
    spotter_reset();
}

/* Takes the log energies of the last 20 ms. Returns the word's number, or the driver's error. */
int hear(const float bands[SPOTTER_INPUT_FRAME_COUNT])
{
    for (int i = 0; i < SPOTTER_INPUT_FRAME_COUNT; i++) {
        spotter_input_frame()[i] = spotter_quantize_frame(bands[i]);
    }
    const int status = spotter_invoke();
    if (status != 0) {
        return status;
    }
    int best = 0;
    for (int word = 1; word < SPOTTER_OUTPUT_OUTPUT_COUNT; word++) {
        best = spotter_output_output()[word] > spotter_output_output()[best] ? word : best;
    }
    return best;
}
