// The second build of the kernels that a decode uses, for the steps that package layout calls simple.
#define SHUNTER_SIMPLE

#include "deliver.cu"
#include "pack.cu"
#include "return.cu"
#include "sum.cu"
#include "wait.cu"
