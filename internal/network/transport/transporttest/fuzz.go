package transporttest

import (
	"math/rand/v2"
	"slices"
)

// Mutations returns valid and a fixed series of damaged copies of it. As the seeds
// of a fuzz test they are run by every `go test`.
func Mutations(valid []byte) [][]byte {
	random := rand.New(rand.NewPCG(uint64(len(valid)), 0))
	all := [][]byte{valid}
	for range 300 {
		data := slices.Clone(valid)
		for n := 1 + random.IntN(3); n > 0 && len(data) > 0; n-- {
			switch at := random.IntN(len(data)); random.IntN(5) {
			case 0:
				data[at] ^= 1 << random.IntN(8)
			case 1:
				data[at] = []byte{0, 0x7f, 0x80, 0xff}[random.IntN(4)]
			case 2:
				data = slices.Delete(data, at, min(len(data), at+1+random.IntN(4)))
			case 3:
				data = slices.Insert(data, at, []byte([]string{"-", "9999999999", ",0", "null"}[random.IntN(4)])...)
			default:
				data = append(data[:at:at], valid[random.IntN(len(valid)):]...)
			}
		}
		all = append(all, data)
	}
	return all
}
