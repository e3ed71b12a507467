/* The firmware's side of keyword_spotter.py. Call ethosu_init() first. */
#include "spotter.h"

#include <string.h>

/* Call this after a gap in the sound, so that the model forgets what came before. */
void start_listening(void)
{
    spotter_reset();
}

/* Takes the last 30 ms of PCM. Returns the word's number, or the driver's error. */
int hear(const int16_t pcm[SPOTTER_INPUT_PCM_COUNT])
{
    memcpy(spotter_input_pcm(), pcm, SPOTTER_INPUT_PCM_COUNT * sizeof *pcm);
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
