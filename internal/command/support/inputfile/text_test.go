package inputfile

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"
)

var small = Table{Tokens: 2, TopK: 3, IDs: []int64{5, 17, 2, 9, -1, 3}}

func expectTable(t *testing.T, data string, want Table) {
	t.Helper()
	got, err := parse([]byte(data))
	if err != nil {
		t.Fatalf("%.200q: %v", data, err)
	}
	if got.Tokens != want.Tokens || got.TopK != want.TopK || !slices.Equal(got.IDs, want.IDs) {
		t.Fatalf("%.200q: got %.200s, want %.200s", data, fmt.Sprint(*got), fmt.Sprint(want))
	}
}

func expectError(t *testing.T, data, want string) {
	t.Helper()
	if got, err := parse([]byte(data)); err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("%.200q: got %.200s and the error %v, want an error with %q", data, fmt.Sprint(got), err, want)
	}
}

func toUTF16(s string, bigEndian bool) string {
	var b []byte
	for _, u := range utf16.Encode([]rune(s)) {
		if bigEndian {
			u = u<<8 | u>>8
		}
		b = append(b, byte(u), byte(u>>8))
	}
	return string(b)
}

func TestTextForms(t *testing.T) {
	const plain = "5,17,2\n9,-1,3\n"
	for name, data := range map[string]string{
		"plain":                 plain,
		"no final line end":     "5,17,2\n9,-1,3",
		"BOM and CRLF":          "\uFEFF5,17,2\r\n9,-1,3\r\n",
		"CR":                    "5,17,2\r9,-1,3\r",
		"UTF-16":                toUTF16("\uFEFF"+plain, false),
		"UTF-16 BE":             toUTF16("\uFEFF"+plain, true),
		"Latin-1 title":         "Donn\xE9es\n" + plain,
		"semicolons":            "sep=;\n5;17;2\n9;-1;3\n",
		"tabs":                  "5\t17\t2\n9\t-1\t3\n",
		"aligned":               "   5  17   2\n   9  -1   3\n",
		"comma and space":       "5, 17, 2\n9, -1, 3\n",
		"Markdown":              "```\n| a | b | c |\n|---|---|---|\n| 5 | 17 | 2 |\n| 9 | -1 | 3 |\n```\n",
		"quotes":                "\"5\",\"17\",\"2\"\n'9','-1','3'\n",
		"empty rows":            "\n5,17,2\n \n,,\n\"\",\"\"\n9,-1,3\n\n",
		"empty margins":         ",,5,17,2,\n,,9,-1,3,\n",
		"titles":                "Routing of layer 13,,\nRows,2\nExported,2024-01-02\n\n" + plain,
		"comments":              "# 1,2,3\n5,17,2 # first\n  #4,5,6\n9,-1,3\n",
		"floats":                "5.0,17.,2e0\n+9,-1.0,0.3E1\n",
		"savetxt":               "5.000000000000000000e+00 1.700000000000000000e+01 2.000000000000000000e+00\n9e+00 -1e+00 3e+00\n",
		"three decimals":        "5.000,17.000,2.000\n9.000,-1.000,3.000\n",
		"decimal commas":        "5,0;17,0;2,0\n9,0;-1,0;3,0\n",
		"names":                 "expert_0,expert_1,expert_2\n" + plain,
		"unrelated names":       "first,second,third\n" + plain,
		"pandas":                ",0,1,2\n0,5,17,2\n1,9,-1,3\n",
		"pandas, filtered":      ",e0,e1,e2\n40,5,17,2\n7,9,-1,3\n",
		"pandas, named index":   "token,0,1,2\n0,5,17,2\n1,9,-1,3\n",
		"pandas, saved twice":   ",Unnamed: 0,0,1,2\n0,0,5,17,2\n1,1,9,-1,3\n",
		"pandas, floats":        "0,1,2\n5.0,17.0,2.0\n9.0,-1.0,3.0\n",
		"pandas, printed":       "   0   1  2\n0  5  17  2\n1  9  -1  3\n",
		"R":                     "\"V1\" \"V2\" \"V3\"\n\"1\" 5 17 2\n\"2\" 9 -1 3\n",
		"index at the end":      "e0,e1,e2,token_id\n5,17,2,0\n9,-1,3,1\n",
		"title over the header": "Layer 13\n\n;0;1;2\n0;5;17;2\n1;9;-1;3\n",
	} {
		t.Run(name, func(t *testing.T) { expectTable(t, data, small) })
	}
}

func TestTopOne(t *testing.T) {
	for _, data := range []string{"4\n0\n7\n", "expert\n4\n0\n7\n", ",0\n0,4\n1,0\n2,7\n", "\"4,0\"\n\"0,0\"\n\"7,0\"\n"} {
		expectTable(t, data, Table{3, 1, []int64{4, 0, 7}})
	}
}

func TestTextRefusals(t *testing.T) {
	for data, want := range map[string]string{
		"":                                     "no rows",
		"e0,e1\n":                              `line 1: column 1: "e0" is not a number`,
		"5,6,7\r\n\r\n8,9\r\n":                 "line 3: it has 2 columns, but line 1 has 3",
		"5,6\r8,9,1\r":                         "line 2: it has 3 columns",
		"e0,e1,e2\n5,6,\n8,9,\n":               "line 2: it has 2 columns, but the header on line 1 names 3",
		"e0,e1\n5,\n8,\n":                      "line 2: it has 1 column, but the header",
		"5,6\n8;9\n":                           `line 2: column 1: "8;9" is not a number`,
		"5,6\n8,-2\n":                          `line 2: column 2: "-2" is negative`,
		"5,6\n8,0.25\n":                        "not a whole number",
		"5,4294967295\n":                       "too large",
		"5,1e999\n":                            "write -1",
		"5,0x10\n":                             "not a number",
		"5,6\n\"8,9\n3,4\n":                    "line 2: column 1",
		"5,6\nTotal,6\n":                       `line 2: column 1: "Total"`,
		"5,6\n8,\x00\x00":                      "line 2: byte 0x00 is not text",
		"NaN,6\n8,9\n":                         `line 1: column 1: "NaN" is not an expert id`,
		"n/a\n8\n":                             `line 1: column 1: "n/a"`,
		",6,7\n8,9,3\n":                        `line 1: column 1: ""`,
		"5,,7\n8,9,3\n":                        `line 1: column 2: ""`,
		"#DIV/0!,6\n8,9\n":                     `line 1: column 1: "#DIV/0!"`,
		"5,6\n#N/A,9\n":                        `line 2: column 1: "#N/A"`,
		"5,6\n###,9\n":                         `line 2: column 1: "###"`,
		"5x,6,7\n8,9,3\n":                      "line 1: \"5x,6,7\" mixes numbers and text",
		"5,6 7,3,2\n8,9,3,4,1\n":               "line 1: \"5,6 7,3,2\" mixes",
		"about 5\n8\n":                         "mixes numbers and text",
		"5;1.000\n8;9\n":                       "could be 1 or 1000",
		"5,0\n8,0\n":                           "decimal comma",
		"0,1,2\n8,9,3\n":                       `line 1: "0,1,2" could be a header`,
		"0,5\n1,9\n2,4\n":                      "column 1 could number the rows",
		"layer,e0,e1\n13,5,6\n13,8,9\n":        `line 1: column 1, "layer", may not hold expert ids`,
		"token,expert\n0,5\n0,6\n1,8\n":        "line 3: token 0 has more than one row",
		"token,id\n0,5\n":                      "named like an index",
		"1,0,0,0,1,0,0,0\n":                    "routing map",
		"PK\x03\x04":                           "ZIP archive",
		toUTF16("\uFEFF5,6\n8,91", false)[:17]: "line 2: column 2",
		toUTF16("5,6\n8,9", false):             "as CSV in UTF-8",
	} {
		expectError(t, data, want)
	}
}

// randomTable chooses distinct experts out of 64, as a router does.
func randomTable(r *rand.Rand, tokens, topK int) Table {
	t := Table{Tokens: tokens, TopK: topK}
	for range tokens {
		for _, id := range r.Perm(64)[:topK] {
			t.IDs = append(t.IDs, int64(id))
		}
	}
	return t
}

// format writes t with commas. The layout gets a row's number and its ids.
func format(t Table, layout string) string {
	var b strings.Builder
	for i := range t.Tokens {
		ids := strings.Trim(fmt.Sprint(t.IDs[i*t.TopK:][:t.TopK]), "[]")
		fmt.Fprintf(&b, layout+"\n", i, strings.ReplaceAll(ids, " ", ","))
	}
	return b.String()
}

func TestLabelsThatOnlyTheRowsReveal(t *testing.T) {
	table := randomTable(rand.New(rand.NewPCG(1, 0)), 200, 4)
	rows := format(table, "%[2]s")
	expectTable(t, "0,1,2,3\n"+rows, table)
	expectTable(t, format(table, "%d,%s"), table)
	expectTable(t, "n,e0,e1,e2,e3\n"+format(table, "%d,%s"), table)

	expectError(t, "1,2,3,4\n"+rows, "could be a header")
	expectError(t, "0.0,1.0,2.0,3.0\n"+rows, "could be a header")
	expectError(t, "0,1,2,3\n"+rows+"0,1,2,3\n", "could be a header")
	expectError(t, format(table, "%[2]s,%[1]d"), "column 5 never repeats")
	expectError(t, format(table, "%d0,%s"), "column 1 never repeats")

	roundRobin := Table{Tokens: 40, TopK: 4}
	for id := range int64(160) {
		roundRobin.IDs = append(roundRobin.IDs, id)
	}
	expectError(t, format(roundRobin, "%[2]s"), "could be a header")
	expectTable(t, "expert_0,expert_1,expert_2,expert_3\n"+format(roundRobin, "%[2]s"), roundRobin)
	expectTable(t, "expert_0,expert_1\n0,1\n1,0\n", Table{2, 2, []int64{0, 1, 1, 0}})
}

// TestMixedForms saves random tables in random mixtures of the forms. A file may
// be refused as ambiguous only if its first row is 0,1,2 and so on, or if it has
// an index and no header. No file may be misread.
func TestMixedForms(t *testing.T) {
	r := rand.New(rand.NewPCG(2, 0))
	pick := func(from ...string) string { return from[r.IntN(len(from))] }
	for range 400 {
		table := randomTable(r, 20+r.IntN(200), 1+r.IntN(8))
		separator, end, quote := pick(",", ", ", ";", "\t", "|"), pick("\n", "\r\n", "\r"), pick("", `"`)
		suffix, header, index := pick("", ".0", ".00e+00"), pick("", "%d", "expert_%d"), r.IntN(2) == 0
		if separator == ";" && table.TopK > 1 {
			suffix = strings.Replace(suffix, ".", ",", 1)
		}
		text := pick("", "# saved by a script"+end, "Routing"+end+end)
		if table.TopK == 1 {
			text = "" // Over one column, a title is a header.
		}
		write := func(label string, cell func(column int) string) {
			var cells []string
			if index {
				cells = append(cells, label)
			}
			for column := range table.TopK {
				cells = append(cells, quote+cell(column)+quote)
			}
			text += strings.Join(cells, separator) + end + pick("", "", "", end)
		}
		if header != "" {
			write("", func(column int) string { return fmt.Sprintf(header, column) })
		}
		for i := range table.Tokens {
			write(fmt.Sprint(i), func(column int) string { return fmt.Sprint(table.IDs[i*table.TopK+column], suffix) })
		}
		text = pick(text, "\uFEFF"+text, toUTF16("\uFEFF"+text, r.IntN(2) == 0))

		mayRefuse := index && header == "" || !index && (header == "%d" && table.TopK < 4 || header == "" && table.IDs[0] == 0)
		if _, err := parse([]byte(text)); err == nil || !mayRefuse || !strings.Contains(err.Error(), "could") {
			expectTable(t, text, table)
		}
	}
}
