
/* Strictly between 0 and 1, from the top 23 bits of SplitMix64. */
static float next_uniform(uint64_t *seed) {
    uint64_t z = *seed += UINT64_C(0x9e3779b97f4a7c15);
    z = (z ^ (z >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ (z >> 27)) * UINT64_C(0x94d049bb133111eb);
    return ((float)(uint32_t)((z ^ (z >> 31)) >> 41) + 0.5f) / 8388608.0f;
}

void ${name}_draw_noise(uint64_t *seed, float *noise) {
    for (int32_t i = 0; i < ${NAME}_NOISE_SIZE; i++) {
        const float u = next_uniform(seed);
        noise[i] = $from_uniform;
    }
}
