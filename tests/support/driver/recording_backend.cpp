// An ExecuTorch backend, under the name of the stock one, that hands each call to the test.
#include <executorch/runtime/backend/interface.h>

#include <vector>

using namespace executorch::runtime;

extern "C" {
int (*on_execute)(const void *payload, size_t payload_bytes, void **tensors, size_t *sizes, int count);
}

static const NamedDataMap *named_data;

extern "C" const void *find_named_data(const char *key, size_t *size)
{
    auto found = named_data->get_data(key);
    *size = found.ok() ? found->size() : 0;
    auto *kept = found.ok() ? new FreeableBuffer(std::move(found.get())) : nullptr;
    return kept ? kept->data() : nullptr;
}

namespace {

struct Recording final : BackendInterface {
    bool is_available() const override { return true; }

    Result<DelegateHandle *> init(BackendInitContext &context, FreeableBuffer *payload,
                                  ArrayRef<CompileSpec>) const override
    {
        named_data = context.get_named_data_map();
        return payload;
    }

    Error execute(BackendExecutionContext &, DelegateHandle *handle, Span<EValue *> args) const override
    {
        std::vector<void *> tensors;
        std::vector<size_t> sizes;
        for (EValue *argument : args) {
            tensors.push_back(argument->toTensor().mutable_data_ptr());
            sizes.push_back(argument->toTensor().nbytes());
        }
        const auto *payload = static_cast<FreeableBuffer *>(handle);
        const int status = on_execute(payload->data(), payload->size(), tensors.data(), sizes.data(),
                                      static_cast<int>(args.size()));
        return status == 0 ? Error::Ok : Error::Internal;
    }
} recording;

const Error registered = register_backend({"EthosUBackend", &recording});

}
