// All that generated C++ kernels include. It leaves out the C++ library, whose headers would triple the build time.
#pragma once

#include "arithmetic.h"
#include "memory.h"
#include "random.h"
#include "threads.h"
#include "tiles.h"
