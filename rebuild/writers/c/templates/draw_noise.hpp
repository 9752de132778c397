
    // Fresh noise for one step. The seed may start at any value, and is advanced.
    static Noise draw_noise(::uint64_t &seed) noexcept {
        Noise noise;
        ::${name}_draw_noise(&seed, noise.data());
        return noise;
    }
