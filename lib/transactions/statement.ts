/** SQL with its values kept apart, since each library spells a placeholder in its own way. */
export class Statement {
  constructor(
    /** The text before, between and after the values. */
    private readonly parts: readonly string[],
    readonly values: unknown[],
    /** The driver's own spelling, counting from 1. */
    private readonly placeholder: (position: number) => string,
  ) {}

  /** The same statement with more text at each end. */
  between(before: string, after: string): Statement {
    const parts = this.parts.with(0, before + this.parts[0]);
    return new Statement(parts.with(-1, parts.at(-1) + after), this.values, this.placeholder);
  }

  /** This statement, and then the text and values of another. */
  concat(next: Statement): Statement {
    const [first = '', ...rest] = next.parts;
    const parts = [...this.between('', first).parts, ...rest];
    return new Statement(parts, [...this.values, ...next.values], this.placeholder);
  }

  /** `escape` protects what the library would take for a placeholder, as in a table's name. */
  text(placeholder = this.placeholder, escape = (part: string): string => part): string {
    return this.parts
      .map((part, index) => (index > 0 ? placeholder(index) : '') + escape(part))
      .join('');
  }
}
