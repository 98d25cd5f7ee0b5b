// The build of the most used kernels for the steps of which Params.OneNode is true.
#define SHUNTER_ONE_NODE

#include "deliver.cu"
#include "pack.cu"
#include "return.cu"
#include "sum.cu"
#include "wait.cu"
