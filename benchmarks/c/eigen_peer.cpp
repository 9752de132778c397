// One policy in fixed-size Eigen, with the work of policy_act around the network.
// The command line defines SIZES, ACTIVATION, ORDER, NORMALISES and SQUASHES.
#define EIGEN_STACK_ALLOCATION_LIMIT 0
#include <Eigen/Core>

namespace {

template <int N>
using Vector = Eigen::Matrix<float, N, 1>;

enum Activation { Relu, Tanh, Elu };

template <int N>
void activate(Vector<N> &x) {
    if (ACTIVATION == Relu) x = x.cwiseMax(0.0f);
    if (ACTIVATION == Tanh) x = x.array().tanh();
    // Not select(), which Eigen 3.4 does not vectorise.
    if (ACTIVATION == Elu) x = x.array().max(0.0f) + (x.array().min(0.0f).exp() - 1.0f);
}

template <int N>
Vector<N> take(const float *&numbers) {
    numbers += N;
    return Eigen::Map<const Vector<N>>(numbers - N);
}

template <int In, int Out, int... Rest>
struct Network;

struct Nothing {
    explicit Nothing(const float *&) {}
};

template <int...>
struct Tail {
    using type = Nothing;
};

template <int In, int Out, int... Rest>
struct Tail<In, Out, Rest...> {
    using type = Network<In, Out, Rest...>;
};

template <int In, int Out, int... Rest>
struct Network {
    static constexpr int inputs = In, outputs = (Out, ..., Rest);
    Eigen::Matrix<float, Out, In, Out == 1 ? Eigen::RowMajor : Eigen::ORDER> weight;
    Vector<Out> bias;
    typename Tail<Out, Rest...>::type tail;

    explicit Network(const float *&numbers)
        : weight(Eigen::Map<const Eigen::Matrix<float, Out, In, Eigen::RowMajor>>((numbers += Out * In) - Out * In)),
          bias(take<Out>(numbers)),
          tail(numbers) {}

    Vector<outputs> operator()(const Vector<In> &x) const {
        Vector<Out> y = bias;
        y.noalias() += weight * x;
        if constexpr (sizeof...(Rest) > 0) {
            activate(y);
            return tail(y);
        } else {
            return y;
        }
    }
};

using Layers = Network<SIZES>;

struct Peer {
    Layers network;
    Vector<Layers::inputs> mean, deviation;
    float obs_bound, action_bound;
};

}  // namespace

// `numbers` holds each layer's weight and bias, then the other members of Peer.
extern "C" void *open_peer(const float *numbers) {
    return new Peer{Layers(numbers), take<Layers::inputs>(numbers), take<Layers::inputs>(numbers), *numbers++, *numbers};
}

extern "C" int act(void *self, const float *obs, float *action) {
    const Peer &peer = *static_cast<Peer *>(self);
    Vector<Layers::inputs> x = Eigen::Map<const Vector<Layers::inputs>>(obs);
    if (x.hasNaN()) return 1;
    if (NORMALISES) x = ((x - peer.mean).array() / peer.deviation.array()).max(-peer.obs_bound).min(peer.obs_bound);
    Vector<Layers::outputs> y = peer.network(x);
    if (y.hasNaN()) return 1;
    Eigen::Map<Vector<Layers::outputs>> result(action);
    if (SQUASHES) result = y.array().tanh() * peer.action_bound;
    else result = y.array().max(-peer.action_bound).min(peer.action_bound);
    return 0;
}
