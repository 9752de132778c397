/* By the bits, since a faulty build may drop a comparison with NaN or infinity. */
static int floats_differ(const float *got, const float *expected, int n, float tolerance) {
    for (int i = 0; i < n; i++) {
        uint32_t got_bits, expected_bits;
        memcpy(&got_bits, got + i, sizeof got_bits);
        memcpy_stored(&expected_bits, expected + i, sizeof expected_bits);
        if (got_bits == expected_bits) continue;
        if ((got_bits & 0x7fffffffu) >= 0x7f800000u || fabsf(got[i] - stored_float(expected + i)) > tolerance) return 1;
    }
    return 0;
}
