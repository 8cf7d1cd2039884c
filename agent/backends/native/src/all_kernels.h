// Every kernel. A file in sets/ includes this inside its own namespace and target, having defined
// kLanes, the floats in a vector, and kRegisters. So these headers include nothing themselves.

#include "vectors.h"
#include "matmul.h"
#include "activation.h"
#include "winograd.h"
#include "inner_layer.h"
#include "background.h"
#include "first_layer.h"
#include "convolutions.h"
#include "dense.h"
#include "adam.h"

const InstructionSet kSet{multiply_in_fp32, convolution_pass, dense_forward, dense_backward, adam};
