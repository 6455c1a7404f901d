// All the kernels. Each .cpp file beside this one builds them for one instruction set.
#include "attention.h"
#include "search.h"

EXPORT Size sources_checksum() { return SOURCES_CHECKSUM; }
