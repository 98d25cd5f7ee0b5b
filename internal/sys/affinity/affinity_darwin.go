package affinity

// Bind does nothing, since macOS binds no thread to a core.
func Bind([]int) (unbind func()) { return func() {} }

// Allowed returns nil, since macOS does not say.
func Allowed() []int { return nil }
