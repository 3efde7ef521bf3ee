type Write = (event: string, fields?: Record<string, unknown>) => void;

export interface Logger {
  info: Write;
  warn: Write;
  error: Write;
  /** The same destination, under another component's tag. */
  child(component: string): Logger;
}

/** One JSON object a line, shaped like the broker's own, so no text can forge a line. */
export function createLogger(
  component: string,
  write: (line: string) => unknown = (line) => process.stderr.write(line),
): Logger {
  const at =
    (level: string): Write =>
    (event, fields) => {
      const timestamp = new Date().toISOString();
      write(`${JSON.stringify({ ...fields, component, event, level, timestamp })}\n`);
    };
  return {
    info: at("info"),
    warn: at("warning"),
    error: at("error"),
    child: (name) => createLogger(name, write),
  };
}
