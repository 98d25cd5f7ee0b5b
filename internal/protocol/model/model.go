// Package model lists the shapes of mixture-of-experts models in wide use. The
// smallest heap holds a token of each, and the benchmark takes them by name.
package model

// Model is the shape of one model's expert layers.
type Model struct {
	Name                  string
	Hidden, Experts, TopK int
}

// All holds the known models.
var All = []Model{
	{"DeepSeek-V3", 7168, 256, 8},
	{"Kimi-K2", 7168, 384, 8},
	{"Qwen3-235B", 4096, 128, 8},
	{"Qwen3.5-397B", 4096, 512, 10},
	{"gpt-oss-120b", 2880, 128, 4},
	{"Llama-4-Maverick", 5120, 128, 1},
	{"Mixtral-8x7B", 4096, 8, 2},
	{"Nemotron-3-Super", 4096, 512, 22},
}
