// The build of the same kernels as in one_node.cu, for the steps of which Params.Simple is true.
#define SHUNTER_SIMPLE

#include "one_node.cu"
