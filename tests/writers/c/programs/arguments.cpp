// All that a program may do with the arguments of `two_sensors` in test_misuse.py. Its status is the line that fails.
#include <algorithm>
#include <cmath>
#include <tuple>
#include <vector>

#include "policy.hpp"

#define CHECK(claim) \
    if (!(claim)) return __LINE__

using namespace rebuild::policy;
using Three = std::array<float, 3>;

struct Reading : Three {};

struct Sensor {
    operator Three() const { return {1, 2, 3}; }
};

static_assert(sizeof(Gyro) == sizeof(Three) && std::is_trivially_copyable_v<Gyro>);
static_assert(std::tuple_size_v<Gyro> == 3 && std::is_same_v<std::tuple_element_t<0, Gyro>, float>);
static_assert(Gyro{1, 2, 3}[2] > 2 && Gyro{{1, 2, 3}}[2] > 2);

static float sum(const Three &values) { return values[0] + values[1] + values[2]; }

int main() {
    const Three plain{1, 2, 3}, zeros{};
    const double wide = 3;
    const Gyro whole{1.0, 2, 3.0f}, nested{{1, 2, float(wide)}}, empty{};
    const Gyro assigned = {1, 2, 3}, assigned_nested = {{1, 2, 3}}, converted = plain;
    const std::vector<Gyro> rows{{1, 2, 3}, plain};
    for (const Gyro &gyro : {whole, nested, assigned, assigned_nested, converted, rows[0], rows[1]}) CHECK(gyro == plain);
    CHECK(empty == zeros && sum(whole) == 6 && std::get<1>(whole) == 2);
    const auto [x, y, z] = whole;
    CHECK(x == 1 && y == 2 && z == 3);
    CHECK(Gear{1}[0] == 1 && Gear{}[0] == 0 && Gyro{{}} == zeros);

    Policy policy;
    Speed speed;
    speed.fill(0);
    speed = {10, 20, 30};
    const Gear gear{1};
    const ActionMask mask{true, true, true};
    const Noise noise{};
    const Three expected{-8, -17, -26};
    Action action;
    Scores scores;
    CHECK(policy.act(gear, whole, speed, mask, noise, action, &scores) == Result::ok);
    CHECK(action == expected && scores == plain);

    Three plain_action{}, plain_scores{};
    const std::array<int32_t, 1> plain_gear{1};
    const std::array<bool, 3> plain_mask{true, true, true};
    CHECK(policy.act(plain_gear, plain, Three(speed), plain_mask, zeros, plain_action, &plain_scores) == Result::ok);
    CHECK(plain_action == expected && plain_scores == plain);

    CHECK(policy.act({1}, {1, 2, 3}, {{10, 20, 30}}, {true, true, true}, {}, action = {}) == Result::ok);
    CHECK(action == expected);
    CHECK(policy.act(gear, Reading{plain}, Sensor{}, mask, noise, action, nullptr) == Result::ok);
    CHECK(action == Three({1, 1, 1}));
    CHECK(policy.act(gear, {NAN, 0, 0}, speed, mask, noise, action, static_cast<Scores *>(nullptr)) == Result::error_nan);

    // One argument becomes another only when the program says so.
    speed = Three(action);
    CHECK(speed == action);
}
