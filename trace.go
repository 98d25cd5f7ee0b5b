package shunter

// WriteTrace writes the rank's flight recorder, which holds its latest rounds, into
// a directory for the command shunter report. It makes the directory if need be,
// and returns the file's path. It is not collective, and works while another
// goroutine waits in a call.
func (g *Group) WriteTrace(dir string) (string, error) {
	path, err := g.engine.WriteTrace(dir)
	return path, public(err)
}
