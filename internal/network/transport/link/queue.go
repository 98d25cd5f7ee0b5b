package link

// Queue is a first-in, first-out queue. It grows to the most that it has held,
// and allocates nothing after that. The zero value is empty.
type Queue[T any] struct {
	ring    []T // Its length is zero or a power of two.
	head, n int
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return q.n }

// At returns the item that is i places from the front. The pointer is good until
// the next Push.
func (q *Queue[T]) At(i int) *T { return &q.ring[(q.head+i)&(len(q.ring)-1)] }

// Push adds v at the back.
func (q *Queue[T]) Push(v T) {
	if q.n == len(q.ring) {
		grown := make([]T, max(8, 2*q.n))
		for i := range q.n {
			grown[i] = *q.At(i)
		}
		q.ring, q.head = grown, 0
	}
	*q.At(q.n) = v
	q.n++
}

// Pop removes and returns the front item, which must exist.
func (q *Queue[T]) Pop() T {
	v := *q.At(0)
	q.head = (q.head + 1) & (len(q.ring) - 1)
	q.n--
	return v
}
