package report

import (
	"context"
	"flag"
	"fmt"
	"html"
	"image"
	"image/color"
	"image/png"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/observe/trace"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

var pictures = flag.String("pictures", "", "a directory in which to keep the screenshots")

const windowWidth, windowHeight = 1160, 4000

// browse opens a page in Chromium, which can reach no host, and returns the document
// once its script has run, with a screenshot. Anything on the console fails the test.
func browse(t *testing.T, page string) (string, image.Image) {
	chromium, err := exec.LookPath("chromium")
	testenv.Need(t, err == nil, "chromium is not installed")
	profile := t.TempDir()
	picture := filepath.Join(profile, "page.png")
	if *pictures != "" {
		picture = filepath.Join(*pictures, t.Name()+".png")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	// Chromium's sandbox does not start for root.
	cmd := exec.CommandContext(ctx, chromium, "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--hide-scrollbars",
		"--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server",
		"--user-data-dir="+profile, "--enable-logging=stderr", fmt.Sprintf("--window-size=%d,%d", windowWidth, windowHeight),
		"--screenshot="+picture, "--dump-dom", "file://"+page)
	var log strings.Builder
	cmd.Stderr = &log
	document, err := cmd.Output()
	if err != nil || strings.Contains(log.String(), ":CONSOLE") {
		t.Fatalf("Chromium ended with %v, and said:\n%s", err, log.String())
	}
	file, err := os.Open(picture)
	must(t, err)
	defer file.Close()
	shot, err := png.Decode(file)
	must(t, err)
	return string(document), shot
}

// rowsWith counts the rows of pixels in which a colour fills at least that many.
func rowsWith(shot image.Image, want color.RGBA, least int) (rows int) {
	for y := range shot.Bounds().Dy() {
		pixels := 0
		for x := range shot.Bounds().Dx() {
			if color.RGBAModel.Convert(shot.At(x, y)) == want {
				pixels++
			}
		}
		if pixels >= least {
			rows++
		}
	}
	return rows
}

func drawn(charts ...string) []string {
	return each(charts, func(id string) string { return `data-drawn="` + id + `"` })
}

func TestThePageShows160Ranks(t *testing.T) {
	testenv.From(t, testenv.Full)
	traces := model{
		nodes: 20, nodeSize: 8, layers: 10,
		rankNs: func(rank, _ int) int64 { return only(rank == 117, 900*us) },
		railNs: func(sender, _, rail int) int64 { return only(sender == 42 && rail == 1, 200*us) },
		rows: func(expert int) int32 {
			return modelRows + int32(expert*7%31) + int32(only(expert == 301, 3*modelRows))
		},
	}.traces()
	dir, _ := save(t, traces[:159])
	page, _, err := report(t, dir)
	must(t, err)
	document, shot := browse(t, page)
	wantAll(t, document, drawn("timeline", "waits", "rails", "experts", "bytes")...)
	analysis, _, _ := strings.Cut(document, `<section id="timeline">`)
	wantAll(t, analysis, "Rank 117 (node14) is slow", "Rail 1 between rank 42 (node5) and ranks 2, 10,", "Expert 301 on rank 75 (node9) is hot", "no trace of rank 159")
	// Every rank has a row of its own in the timeline, and the whole page fits the window.
	if rows := rowsWith(shot, color.RGBA{0xf3, 0xc5, 0x7a, 0xff}, 100); rows < 3*158 {
		t.Errorf("waits fill %d rows of pixels", rows)
	}
	if corner := color.RGBAModel.Convert(shot.At(windowWidth/2, windowHeight-1)); corner != (color.RGBA{0xf6, 0xf7, 0xf9, 0xff}) {
		t.Errorf("the page is longer than %d pixels", windowHeight)
	}
}

// reader zooms the timeline in and out again, and then points all over every chart.
const reader = `<script>
const seen = new Set(), pictures = new Set();
for (const label of ["All", "+", "All"]) {
  [...document.querySelectorAll("button")].find(button => button.textContent === label).click();
  pictures.add(document.querySelector("canvas").toDataURL());
}
for (const canvas of document.querySelectorAll("canvas")) {
  const area = canvas.getBoundingClientRect();
  for (let y = 0; y < area.height; y += 25) {
    for (let x = 0; x < area.width; x += 25) {
      canvas.dispatchEvent(new PointerEvent("pointermove", { clientX: area.x + x, clientY: area.y + y }));
      seen.add(canvas.dataset.drawn + ": " + tip.textContent);
    }
  }
}
document.body.dataset.pictures = pictures.size;
Object.assign(document.body.appendChild(document.createElement("pre")), { id: "tips", textContent: [...seen].join("\n") });
</script>`

func TestTextsStayText(t *testing.T) {
	const markup = `</script><b id="made">&amp;"'{{.}}<!--<script>console.log(1)</script>` + "\x1b[2J"
	traces := model{nodes: 2, nodeSize: 2, layers: 8}.traces()
	for _, tr := range traces {
		tr.Hosts[0], tr.Device, tr.Rails[0].Name, tr.Rounds[15].Kind = markup, markup, markup, markup
		tr.Failure = &trace.Failure{Cause: markup, Ranks: []int{0}, Message: markup}
	}
	traces[3].Rounds, traces[3].Unread = nil, markup
	dir, _ := save(t, traces)
	page, printed, err := report(t, dir)
	must(t, err)
	if strings.Contains(printed, "\x1b") {
		t.Errorf("an escape reached the terminal: %q", printed)
	}
	text, err := os.ReadFile(page)
	must(t, err)
	must(t, os.WriteFile(page, append(text, reader...), 0o600))
	document, _ := browse(t, page)
	wantAll(t, document, append(drawn("timeline", "waits", "rails", "experts", "bytes"), `data-pictures="2"`)...)
	_, tips, _ := strings.Cut(html.UnescapeString(document), `<pre id="tips">`)
	wantAll(t, tips, "timeline: rank 0 ("+markup+")\nround ", "waits: rank 0 ("+markup+")\nwaited ", "experts: expert 0 on rank 0 ("+markup+")")
	wantAll(t, html.UnescapeString(document), "<p>"+markup+"</p>", "<td>"+markup+"</td>")
	if strings.Contains(document, `<b id="made">`) {
		t.Error("a text has become an element")
	}
}

func TestThePageOfARankWithoutRounds(t *testing.T) {
	dir, _ := save(t, model{nodes: 1, nodeSize: 1}.traces())
	page, _, err := report(t, dir)
	must(t, err)
	document, _ := browse(t, page)
	wantAll(t, document, append(drawn("timeline", "waits"), "Nothing to blame", "No rail is recorded", "No recorded dispatch")...)
}
