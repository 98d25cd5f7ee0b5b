package nic

import (
	"testing"

	"github.com/shunter-ep/shunter/internal/network/transport/nic/nictest"
)

func TestLevelsAreReadAsNCCLReadsThem(t *testing.T) {
	for text, want := range map[string]Level{"LOC": LevelLOC, "NVL": LevelNVL, "PXB": LevelPXB, "0": LevelLOC, "1": LevelPIX, "3": LevelPHB, "5": LevelSYS} {
		if got, ok := ParseLevel(text); !ok || got != want {
			t.Errorf("%s gives %v, %v; wanted %v", text, got, ok, want)
		}
	}
	for _, text := range []string{"", "nvl", "-1"} {
		if _, ok := ParseLevel(text); ok {
			t.Errorf("%q is taken for a level", text)
		}
	}
}

func TestTheLevelBetweenTwoDevices(t *testing.T) {
	const upper = "pci0000:00/0000:00:01.0/0000:01:00.0/"
	tree := nictest.New(t)
	gpu := tree.AddDevice(upper+"0000:02:00.0/0000:03:00.0", 0)
	for other, want := range map[string]Level{
		tree.AddDevice(upper+"0000:02:01.0/0000:04:00.0", 0):                           LevelPIX,
		tree.AddDevice(upper+"0000:02:02.0/0000:05:00.0/0000:06:00.0/0000:07:00.0", 0): LevelPXB,
		tree.AddDevice("pci0000:00/0000:00:02.0/0000:10:00.0", 0):                      LevelPHB,
		tree.AddDevice("pci0000:40/0000:40:01.0/0000:41:00.0", 0):                      LevelPHB,
		tree.AddDevice("pci0000:80/0000:80:01.0/0000:81:00.0", 1):                      LevelSYS,
		"0000:ff:00.0": LevelSYS,
	} {
		if there, back := Sysfs(tree.Root).Level(gpu, other), Sysfs(tree.Root).Level(other, gpu); there != want || back != want {
			t.Errorf("%s is at %v and %v, wanted %v", other, there, back, want)
		}
	}
}
