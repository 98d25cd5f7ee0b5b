//go:build !linux

package main

import "github.com/shunter-ep/shunter/internal/mem"

func preferHugePages(mem.Span) {}
