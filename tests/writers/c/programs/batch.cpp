// Two steps of a batch in which one row has a bad index. Prints each row's result, state and action.
#include <cstdio>
#include <memory>
#include <vector>

#include "policy.hpp"

using namespace rebuild::policy;

int main() {
    const std::size_t rows = 60;
    // The policy has an output called "batch", which keeps that name.
    const auto batch = std::make_unique<Batch_1>();
    std::vector<Count> index(rows);
    std::vector<Errors> x(rows);
    std::vector<State> state(rows);
    std::vector<Action> action(rows);
    std::vector<Batch> hidden(rows);
    std::vector<Result> results(rows);
    for (std::size_t row = 0; row < rows; row++) {
        index[row][0] = row == 50 ? 3 : static_cast<int>(row % 3);
        x[row].fill(static_cast<float>(row) / 32);
    }
    if (batch->act(rows, index.data(), x.data(), state.data(), action.data()) != Result::error_index) return 1;
    if (batch->act(rows, index.data(), x.data(), state.data(), action.data(), hidden.data(), results.data()) == Result::ok)
        return 2;
    for (std::size_t row = 0; row < rows; row++)
        std::printf("%d %g %.9g\n", static_cast<int>(results[row]), state[row][1], action[row][19]);
}
