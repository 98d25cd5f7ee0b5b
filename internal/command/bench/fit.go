package bench

import (
	"cmp"
	"fmt"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
)

const (
	// flushBytes covers the buffer that flushes a GPU's L2 cache.
	flushBytes = 256 << 20
	hugePage   = 2 << 20
	// choiceBytes covers a plan's tables, ids and weights for one choice, and
	// rowNoteBytes what the reference notes about one row.
	choiceBytes, rowNoteBytes = 48, 96
)

// fits refuses a job that needs more memory than the site has free. It works in
// floating point, since the sizes that flags allow overflow 64 bits.
func (j *job) fits(site *spawn.Site) error {
	if j.Table != nil {
		if err := j.unplaced().fits(site); err != nil {
			return err
		}
	}
	processes := 1.0
	if site.Processes {
		processes = float64(len(site.Here))
	}
	host := processes * (spawn.ProcessBytes + 8*float64(len(j.Nodes))*float64(j.Tokens*j.TopK))
	received, data := j.received(), make([]float64, max(site.GPUs, 1))
	var largest float64
	for turn, rank := range site.Here {
		host += rowNoteBytes * (received[rank] + float64(j.Tokens))
		rows, others := j.rankBytes(site.Device, rank, received[rank])
		// The peers of a timed rank have one set of rows between them.
		if j.mirrored() && !j.Shared {
			largest, rows = max(largest, rows), 0
		}
		data[turn%len(data)] += rows + others
	}
	data[0] += 2 * largest
	if j.PCIe {
		host += float64(site.HeapBytes) * float64(len(site.Here))
	}
	heaps := float64(site.HeapBytes) * float64(len(site.Here))
	if site.Device == device.CPU {
		// The copy rate is measured, and its buffers freed, before the rows exist.
		return j.enough("memory", host+heaps+data[0]+2*float64(cpuCopyBytes), heaps, site.HostBytes, len(site.Here))
	}
	sharing := (len(site.Here) + site.GPUs - 1) / site.GPUs
	gpuHeaps, need := float64(site.HeapBytes)*float64(sharing), 0.0
	for _, bytes := range data {
		need = max(need, bytes+gpuHeaps+flushBytes)
	}
	if site.Processes && !site.Launched {
		need += float64(sharing-1) * (spawn.ContextBytes + flushBytes)
	}
	if err := j.enough("GPU memory", need, gpuHeaps, site.GPUBytes, sharing); err != nil {
		return err
	}
	// Two thirds of a heap may be the network's staging.
	if heaps = heaps * 2 / 3; j.nodes() == 1 || j.NICRate > 0 {
		heaps = 0
	}
	return j.enough("host memory", host+heaps, heaps, site.HostBytes, len(site.Here))
}

func (j *job) enough(what string, need, heaps float64, free int64, ranks int) error {
	if need <= float64(free) {
		return nil
	}
	return fmt.Errorf("%d ranks with %d tokens each, hidden %d and top-%d need about %s of %s (%s of it heaps), but %s is free; lower --tokens, --hidden, --heap or the ranks",
		ranks, j.Tokens, j.Hidden, j.TopK, cli.Size(need), what, cli.Size(heaps), cli.Size(float64(free)))
}

// received returns the rows that each rank gets from a routing file, or can
// expect from drawn routing.
func (j *job) received() []float64 {
	ranks := len(j.Nodes)
	rows, lastToken := make([]float64, ranks), make([]int, ranks)
	for source, before := 0, 0; j.File != nil && source < ranks; source++ {
		ids, seats := j.seatIDs(source), j.seats()
		for i, id := range ids {
			if id < 0 {
				continue
			}
			if rank, token := layout.OwnerOf(int(id), ranks, seats), before+i/j.TopK+1; j.ByExpert || lastToken[rank] != token {
				rows[rank]++
				lastToken[rank] = token
			}
		}
		before += len(ids) / j.TopK
	}
	if j.Odds != nil {
		// A token's choices on one rank may share a row, so this errs on the large side.
		table := cmp.Or(j.Table, placement.Default(j.Experts, ranks))
		for rank, share := range table.RankShares(placement.Counts(j.Odds)) {
			if rows[rank] = share * float64(j.TopK*ranks*j.Tokens); !j.ByExpert {
				rows[rank] = min(rows[rank], float64(ranks*j.Tokens))
			}
		}
		return rows
	}
	for rank := 0; j.File == nil && rank < ranks; rank++ {
		local, missed := j.localSeats(rank), 1.0
		for drawn := range j.TopK {
			missed *= float64(max(j.Experts-local-drawn, 0)) / float64(j.Experts-drawn)
		}
		perToken := 1 - missed
		if j.ByExpert {
			perToken = float64(j.TopK*local) / float64(j.Experts)
		}
		rows[rank] = perToken * float64(ranks*j.Tokens)
	}
	return rows
}

// rankBytes returns the device memory of a rank that receives that many rows: that of the
// experts' rows, and the rest.
func (j *job) rankBytes(kind string, rank int, rows float64) (rowBytes, others float64) {
	sent, scales := j.sentBytes()
	in, inScales := j.inputBytes()
	perRow := float64(sent + 2*j.Hidden)
	bytes := float64(j.Tokens) * float64(in+4*inScales+2*j.Hidden+choiceBytes*j.TopK)
	if !j.Decode {
		if j.capped() {
			rows *= spareRoom
		}
		return rows * (perRow + float64(4*scales)), bytes + rows*float64(16*j.TopK+8)
	}
	local, arrivals := float64(j.localSeats(rank)), float64(j.shape(0).ExpertStride)
	rowBytes = local * arrivals * perRow
	if kind == device.CPU && !j.Shared {
		// Only the pages at the start of each expert's rows are touched.
		rowBytes = min(rowBytes, rows*perRow+local*2*hugePage)
	}
	return rowBytes, bytes + local*arrivals*float64(4*scales+4) + arrivals*float64(4*j.TopK+8)
}
