// Stands in for Arm's header, so that the NEON kernels run on any CPU.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/arm/neon/dot.h>
#include <simde/arm/neon/ld1.h>
#include <simde/arm/neon/qtbl.h>
