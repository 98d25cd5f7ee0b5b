package spawn

const (
	// ContextBytes is what a process's CUDA context takes of an H200.
	ContextBytes = 550 << 20
	// ProcessBytes covers a process's runtime and its staging.
	ProcessBytes = 32 << 20
)
