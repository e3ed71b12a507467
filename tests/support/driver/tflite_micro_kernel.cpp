// An "ethos-u" kernel for TFLite Micro's Python package, which has none and ships no headers.
// It passes the test what the stock kernel passes the driver.
#include <cstddef>
#include <cstdint>

namespace tflite {
namespace micro {
struct TfLiteContext;
struct Integers {
    int size, data[1];
};
struct TfLiteNode {
    Integers *inputs;
};
struct Tensor {
    void *data;
    Integers *shape;
};
const Tensor *GetEvalInput(const TfLiteContext *, const TfLiteNode *, int);
}
}
using namespace tflite::micro;

struct Registration {
    void *init, *free, *prepare;
    int (*invoke)(TfLiteContext *, TfLiteNode *);
    void *reset;
    int32_t builtin_code;
    const char *custom_name;
};
struct Resolver {
    virtual Registration *FindOp(int code) const = 0;
    virtual Registration *FindOp(const char *name) const = 0;
};

extern "C" {
int (*on_invoke)(const void *, int, uint64_t *, const size_t *, int);
}

static int invoke(TfLiteContext *context, TfLiteNode *node)
{
    const Tensor *commands = GetEvalInput(context, node, 0);
    uint64_t bases[3];
    size_t sizes[3];
    for (int i = 0; i < 3; i++) {
        const Tensor *region = GetEvalInput(context, node, 1 + i);
        bases[i] = reinterpret_cast<uintptr_t>(region->data);
        sizes[i] = region->shape->data[0];
    }
    return on_invoke(commands->data, commands->shape->data[0], bases, sizes, 3) != 0;
}

// The resolver's AddCustom is not exported, so this takes the place of an operator that no file uses.
extern "C" bool add_ethos_u(Resolver *resolver)
{
    Registration *unused = resolver->FindOp("CIRCULAR_BUFFER");
    *unused = {nullptr, nullptr, nullptr, invoke, nullptr, unused->builtin_code, "ethos-u"};
    return true;
}
