package main

// #include <stdint.h>
// void useTable(uintptr_t address);
import "C"

import "github.com/shunter-ep/shunter/internal/sys/nofork"

func init() { C.useTable(C.uintptr_t(nofork.Table())) }
