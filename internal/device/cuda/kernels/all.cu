// The one translation unit, which is compiled to PTX for each code path.
#include "claim.cu"
#include "deliver.cu"
#include "measure.cu"
#include "pack.cu"
#include "place.cu"
#include "read_map.cu"
#include "relay.cu"
#include "return.cu"
#include "route.cu"
#include "signal.cu"
#include "sum.cu"
#include "dispatch_layout.cu"
#include "wait.cu"

// The emulator builds all kernels into one library.
#ifdef SHUNTER_EMULATOR
#include "probe.cu"
#include "copy_queue.cu"
#include "product.cu"
#endif
