
/* Fills noise with ${NAME}_NOISE_SIZE fresh numbers, for one step. The seed may start at any value, and is
 * advanced. It is the generator's whole state. */
void ${name}_draw_noise(uint64_t *seed, float *noise);
