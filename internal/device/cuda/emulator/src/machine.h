// The made-up machine, as the variables in emulator.go describe it.
#pragma once

#include <stdlib.h>
#include <string.h>

namespace emulator {

inline int setting(const char* name, int otherwise) {
  const char* text = getenv(name);
  return text && *text ? atoi(text) : otherwise;
}

inline bool setting_is(const char* name, const char* value) {
  const char* text = getenv(name);
  return text && !strcmp(text, value);
}

inline bool peers_are(const char* kind) { return setting_is("SHUNTER_EMULATOR_PEERS", kind); }
inline bool imex_is(const char* state) { return setting_is("SHUNTER_EMULATOR_IMEX", state); }
inline int host_number() { return setting("SHUNTER_EMULATOR_HOST", 0); }
inline int clique() { return setting("SHUNTER_EMULATOR_CLIQUE", 0); }

}  // namespace emulator
