package frame

import (
	"bytes"
	"runtime"
	"testing"
)

func FuzzFrame(f *testing.F) {
	f.Add(Frame{Part, 3, 7, []byte("body")}.AppendTo(nil))
	f.Add(Frame{Kind: Statuses}.AppendTo(nil))
	f.Add(bytes.Repeat([]byte{0xff}, HeaderBytes))
	f.Fuzz(func(t *testing.T, data []byte) {
		got, err := Read(bytes.NewReader(data), 8)
		if err == nil && (got.Rank >= 8 || !bytes.HasPrefix(data, got.AppendTo(nil))) {
			t.Errorf("read %+v", got)
		}
	})
}

func TestLengthAloneAllocatesLittle(t *testing.T) {
	header := Frame{Body: make([]byte, maxBodyBytes)}.AppendTo(nil)[:HeaderBytes]
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := Read(bytes.NewReader(header), 1)
	runtime.ReadMemStats(&after)
	if grown := after.TotalAlloc - before.TotalAlloc; err == nil || grown > maxBodyBytes/16 {
		t.Errorf("allocated %d bytes, with error %v", grown, err)
	}
}
