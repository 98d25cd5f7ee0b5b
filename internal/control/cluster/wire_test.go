package cluster

import (
	"bytes"
	"context"
	"net"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

func FuzzFrame(f *testing.F) {
	f.Add(frame{framePart, 3, 7, []byte("body")}.appendTo(nil))
	f.Add(frame{kind: frameNews}.appendTo(nil))
	f.Add(bytes.Repeat([]byte{0xff}, headerBytes))
	f.Fuzz(func(t *testing.T, data []byte) {
		got, err := readFrame(bytes.NewReader(data), 8)
		if err == nil && (got.rank >= 8 || !bytes.HasPrefix(data, got.appendTo(nil))) {
			t.Errorf("read %+v", got)
		}
	})
}

func TestLengthAloneAllocatesLittle(t *testing.T) {
	header := frame{body: make([]byte, maxBodyBytes)}.appendTo(nil)[:headerBytes]
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := readFrame(bytes.NewReader(header), 1)
	runtime.ReadMemStats(&after)
	if grown := after.TotalAlloc - before.TotalAlloc; err == nil || grown > maxBodyBytes/16 {
		t.Errorf("allocated %d bytes, with error %v", grown, err)
	}
}

func FuzzNews(f *testing.F) {
	f.Add(newsFrame([]status{{1, closed, 4}, {1, dead, 0}, {7, present, 9}}).body)
	f.Add(newsFrame([]status{{8, dead, 0}}).body)
	f.Add([]byte{1})
	f.Fuzz(func(t *testing.T, body []byte) {
		news, err := parseNews(body, 8)
		if err != nil {
			return
		}
		b := newGossipState(8, 1, nil)
		b.learn(news...)
		if !bytes.Equal(newsFrame(news).body, body) || len(b.learn(news...)) > 0 {
			t.Errorf("%+v does not encode as it came, or is news twice", news)
		}
	})
}

// FuzzRound gives a collective call any part from the other rank.
func FuzzRound(f *testing.F) {
	f.Add(byte(callSplit), []byte{3})
	f.Add(byte(callSplit), []byte{})
	f.Add(byte(callRefused), []byte("why"))
	f.Add(byte(0xff), []byte{0})
	f.Fuzz(func(t *testing.T, c byte, body []byte) {
		m := localGroup(t, Config{Size: 2})[0]
		m.gossip.post(0, 1, append([]byte{c}, body...))
		err := m.Split(t.Context(), func(int) bool { return true })
		if valid := call(c) == callSplit && len(body) == 1; valid != (err == nil) {
			t.Errorf("got %v", err)
		}
	})
}

// FuzzIntroduction gives the first step of Join, which opens no socket, any
// message from rank 0.
func FuzzIntroduction(f *testing.F) {
	f.Add([]byte(`{"Settings":{"node sizes":"[]","ranks per node":"0","the control protocol":"2","the group's size":"2"}}`))
	f.Add([]byte(`{"Rank":-1,"Contact":"::1%x"}`))
	f.Add([]byte(`null`))
	f.Fuzz(func(t *testing.T, message []byte) {
		cfg := Config{Rank: 1, Size: 2, AllGather: func(_ context.Context, mine []byte) ([][]byte, error) {
			return [][]byte{message, mine}, nil
		}}
		must(t, cfg.complete())
		j := &joining{cfg: cfg, meeting: borrowed{cfg}}
		if err := j.introduce(t.Context()); err == nil && (j.member.Size() != 2 || !j.contact().IsValid()) {
			t.Errorf("accepted %+v", j.ranks)
		}
	})
}

// FuzzFiles gives a fetch any reply that carries no descriptor.
func FuzzFiles(f *testing.F) {
	f.Add(frame{kind: frameFiles}.appendTo(nil))
	f.Add(append(frame{kind: frameFiles, number: 2}.appendTo(nil), 0))
	f.Add(frame{kind: frameFiles, number: 1 << 63}.appendTo(nil))
	f.Add(frame{kind: frameRefusal, body: []byte("no")}.appendTo(nil))
	f.Fuzz(func(t *testing.T, reply []byte) {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
		must(t, err)
		ours, theirs := os.NewFile(uintptr(fds[0]), "ours"), os.NewFile(uintptr(fds[1]), "theirs")
		conn, err := net.FileConn(ours)
		must(t, err, ours.Close())
		defer conn.Close()
		_, err = theirs.Write(reply[:min(len(reply), 4096)])
		must(t, err, theirs.Close())
		files, err := receiveFiles(conn.(*net.UnixConn))
		if announced, _ := readFrame(bytes.NewReader(reply), 1); len(files) > 0 || err == nil && announced.number != 0 {
			t.Errorf("got %d files and error %v for %+v", len(files), err, announced)
		}
	})
}
