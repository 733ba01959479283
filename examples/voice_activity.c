/* Finds the speech in a recording with silero-vad, block by block as from a microphone.
 * voice_activity_in_c.py exports the LSTM and builds this. It assumes a little-endian machine.
 *
 *     voice_activity layers.bin recording.wav
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vad.h"

/* In samples. Each step sees a frame, after the end of the one before. */
enum { RATE = 16000, FRAME = 512, CONTEXT = 64, WINDOW = 256, HOP = 128 };
enum { BINS = WINDOW / 2 + 1, PLACES = 4, TAPS = 3, MOST_CHANNELS = 16 };

static struct {
    float basis[2][BINS][WINDOW];
    float w0[128 * BINS * TAPS], b0[128], w1[64 * 128 * TAPS], b1[64];
    float w2[64 * 64 * TAPS], b2[64], w3[vad_X_WIDTH * 64 * TAPS], b3[vad_X_WIDTH];
    float output[vad_Y_WIDTH], output_bias;
} layers;

static void require(int condition, const char *path, const char *expected) {
    if (!condition) {
        fprintf(stderr, "%s: expected %s\n", path, expected);
        exit(2);
    }
}

/* From x[places][in] to y[places / stride][out], with zeros around x, and then a ReLU. */
static void convolve(const float *x, int places, int in, int stride, const float *weights,
                     const float *bias, int out, float *y) {
    for (int place = 0; place < places; place += stride)
        for (int o = 0; o < out; o++) {
            float sum = bias[o];
            for (int tap = place == 0; tap < TAPS && place + tap <= places; tap++)
                for (int i = 0; i < in; i++)
                    sum += x[(place + tap - 1) * in + i] * weights[(o * in + i) * TAPS + tap];
            *y++ = fmaxf(sum, 0);
        }
}

/* The LSTM's input: a short spectrogram of the samples, encoded. */
static void encode(const float *samples, float *x) {
    float a[PLACES * BINS], b[PLACES * BINS];
    for (int place = 0; place < PLACES; place++)
        for (int bin = 0; bin < BINS; bin++) {
            float real = 0, imaginary = 0;
            for (int i = 0; i < WINDOW; i++) {
                real += samples[place * HOP + i] * layers.basis[0][bin][i];
                imaginary += samples[place * HOP + i] * layers.basis[1][bin][i];
            }
            a[place * BINS + bin] = hypotf(real, imaginary);
        }
    convolve(a, 4, BINS, 1, layers.w0, layers.b0, 128, b);
    convolve(b, 4, 128, 2, layers.w1, layers.b1, 64, a);
    convolve(a, 2, 64, 2, layers.w2, layers.b2, 64, b);
    convolve(b, 1, 64, 1, layers.w3, layers.b3, vad_X_WIDTH, x);
}

/* Reads up to the first sample. Gives the samples of each channel. */
static size_t read_header(FILE *file, const char *path, int *channels) {
    struct { char name[4]; uint32_t size; } chunk;
    struct { uint16_t kind, channels; uint32_t rate, bytes; uint16_t block, bits; } format = {0};
    char start[12];
    require(fread(start, 12, 1, file) && !memcmp(start + 8, "WAVE", 4), path, "a WAV file");
    for (;;) {
        require(fread(&chunk, sizeof chunk, 1, file), path, "a WAV file with samples");
        if (!memcmp(chunk.name, "data", 4)) break;
        long rest = chunk.size + chunk.size % 2L;
        if (!memcmp(chunk.name, "fmt ", 4) && chunk.size >= sizeof format)
            rest -= fread(&format, 1, sizeof format, file);
        fseek(file, rest, SEEK_CUR);
    }
    *channels = format.channels;
    require(format.bits == 16 && format.rate == RATE, path, "16-bit samples at 16000 Hz");
    require(*channels >= 1 && *channels <= MOST_CHANNELS, path, "1 to 16 channels");
    return chunk.size / 2 / *channels;
}

int main(int count, char **words) {
    require(count == 3, words[0], "layers.bin and a recording");
    FILE *weights = fopen(words[1], "rb"), *sound = fopen(words[2], "rb");
    require(weights && fread(&layers, sizeof layers, 1, weights), words[1], "the layers' weights");
    require(sound != NULL, words[2], "a file that can be read");
    int channels, was_speech = 0;
    size_t left = read_header(sound, words[2], &channels), found;

    float state[vad_STATE_WIDTH], x[vad_X_WIDTH], y[vad_Y_WIDTH];
    void *scratch = malloc(vad_scratch_size(1, 1));
    require(scratch && vad_is_supported(), words[0], "a CPU like the one that it was built for");
    vad_reset(state, 1);

    /* From here on, all but the reading and the printing could run in a real-time thread. */
    float samples[CONTEXT + FRAME + CONTEXT] = {0}, *frame = samples + CONTEXT;
    int16_t block[FRAME * MOST_CHANNELS];
    double seconds = 0;
    while ((found = fread(block, 2 * channels, left < FRAME ? left : FRAME, sound))) {
        memcpy(samples, samples + FRAME, CONTEXT * sizeof(float));
        memset(frame, 0, FRAME * sizeof(float));
        for (size_t i = 0; i < found * channels; i++)
            frame[i / channels] += block[i] / (32768.0f * channels);
        for (int i = 0; i < CONTEXT; i++) frame[FRAME + i] = frame[FRAME - 2 - i]; /* a mirror */

        encode(samples, x);
        require(vad_run(x, y, state, 1, 1, scratch) == 0, "vad_run", "no error");
        float logit = layers.output_bias;
        for (int i = 0; i < vad_Y_WIDTH; i++) logit += fmaxf(y[i], 0) * layers.output[i];

        if ((logit > 0) != was_speech)
            printf(was_speech ? "%6.2f s\n" : "speech from %6.2f s to ", seconds);
        was_speech = logit > 0, left -= found, seconds += (double)FRAME / RATE;
    }
    if (was_speech) printf("%6.2f s\n", seconds);
    free(scratch);
    return 0;
}
