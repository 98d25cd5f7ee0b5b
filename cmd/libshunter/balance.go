package main

import (
	"encoding/json"

	"github.com/shunter-ep/shunter/internal/placementfile"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
)

// balanceRequest asks for the placement of all of a model's layers. Its paths are bytes,
// because they need not be UTF-8.
type balanceRequest struct {
	// Rebalance asks for the results of EPLB's function, and needs nothing else.
	Rebalance *placement.Rebalancing
	// Plan asks for new tables, which stay near those in From and are saved in To.
	// Without it, the answer is the tables in From, for that many Ranks.
	Plan     *placement.ModelRequest
	From, To *[]byte
	Ranks    int
}

// answer returns JSON: EPLB's results, or a file of tables in Shunter's format.
func (r *balanceRequest) answer() (_ response, err error) {
	if r.Rebalance != nil {
		result, err := placement.Rebalance(*r.Rebalance)
		text, _ := json.Marshal(result) // Lists of integers cannot fail to encode.
		return response{Table: string(text)}, err
	}
	var m *placement.Model
	if r.From != nil {
		m, err = placementfile.ReadModel(string(*r.From), r.Ranks)
	}
	if err == nil && r.Plan != nil {
		r.Plan.Previous = m
		if m, err = placement.PlanModel(*r.Plan); err == nil && r.To != nil {
			err = placementfile.WriteModel(string(*r.To), m, r.Plan.Format)
		}
	}
	if err != nil {
		return response{}, err
	}
	m.Unnumbered = false
	return response{Table: string(m.Encode())}, nil
}
