package cuda

import "sync"

// registry shares things among the ranks of a process, and counts their users.
// Undoing a mapping or a module may wait for the whole GPU, so only the last
// user does it, when no other rank of the process can be waiting for that one.
type registry[T any] struct {
	mu      sync.Mutex
	entries map[string]*entry[T]
}

type entry[T any] struct {
	value T
	users int
}

// acquire returns the thing with that key, which create makes for its first user.
func (r *registry[T]) acquire(key string, create func() (T, error)) (T, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	e := r.entries[key]
	if e == nil {
		value, err := create()
		if err != nil {
			return value, err
		}
		if r.entries == nil {
			r.entries = map[string]*entry[T]{}
		}
		e = &entry[T]{value: value}
		r.entries[key] = e
	}
	e.users++
	return e.value, nil
}

// release undoes acquire, and calls destroy after the last user.
func (r *registry[T]) release(key string, destroy func(T) error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	e := r.entries[key]
	if e.users--; e.users > 0 {
		return nil
	}
	delete(r.entries, key)
	return destroy(e.value)
}
