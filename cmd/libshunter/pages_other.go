//go:build !linux

package main

import "github.com/shunter-ep/shunter/internal/sys/mem"

func preferHugePages(mem.Span) {}
