#ifdef REBUILD_BATCH
$state// Scratch for many observations in one call. Use one for each thread, and keep it off a small stack.
class $class_name {
public:
    // Each argument points at `count` rows, as the data() of a std::vector does. A row that does not act keeps its
    // outputs and its state, and the others act. `results` gets each row's result. Gives the first that is not ok.
    Result act(std::size_t count, $parameters, Result *results = nullptr) noexcept {
        int first_error = 0, errors[${NAME}_BATCH_ROWS];
        for (std::size_t done = 0; done < count; done += ${NAME}_BATCH_ROWS) {
            const std::size_t rows = count - done < ${NAME}_BATCH_ROWS ? count - done : ${NAME}_BATCH_ROWS;
            const int error = ::${name}_act_batch(&memory_, rows, $pointers, errors);
            if (!first_error) first_error = error;
            for (std::size_t row = 0; results && row < rows; row++) results[done + row] = static_cast<Result>(errors[row]);
        }
        return static_cast<Result>(first_error);
    }

private:
    ::${name}_batch_t memory_;
};
#endif
