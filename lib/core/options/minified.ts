/** Whether a minifier or a bundler probably made this class name, as with `e`, `Ae` and `t$1`. */
export function looksMinified(className: string): boolean {
  return /^(?:.{0,2}|[a-z_$]..)(?:\$\d+)?$/.test(className);
}
