import type { Outbox, OutboxRow, RowChange, RowVersion } from '../../../lib/follow-ups/outbox.js';

type Stored = Omit<OutboxRow, 'dueIn'> & { dueAt: number };

export const OUTBOX_METHODS = ['insert', 'update', 'remove', 'read', 'due', 'names', 'page'];

/** The follow-ups' table. */
export class OutboxTable implements Outbox {
  private readonly rows = new Map<string, Stored>();

  async insert({ dueIn, ...row }: OutboxRow) {
    if (this.rows.has(idOf(row))) return false;
    this.rows.set(idOf(row), { ...row, dueAt: Date.now() + dueIn });
    return true;
  }

  async update(seen: RowVersion, { dueIn, data, ...change }: RowChange) {
    const row = this.rows.get(idOf(seen));
    if (row?.version !== seen.version) return false;
    Object.assign(row, change, data && { data });
    if (dueIn !== undefined) row.dueAt = Date.now() + dueIn;
    return true;
  }

  async remove(seen: RowVersion) {
    return this.rows.get(idOf(seen))?.version === seen.version && this.rows.delete(idOf(seen));
  }

  async read(key: string) {
    return this.all().filter((row) => row.key === key);
  }

  async due(names: readonly string[], limit: number) {
    const due = this.all().filter(({ dueIn }) => dueIn <= 0);
    due.sort((a, b) => a.dueIn - b.dueIn);
    return names.flatMap((name) => due.filter((row) => row.name === name).slice(0, limit));
  }

  async names() {
    return [...new Set(this.all().map(({ name }) => name))];
  }

  /** One page holds them all. */
  async page(after?: unknown) {
    return after ? [] : this.all();
  }

  all(): OutboxRow[] {
    return [...this.rows.values()].map(({ dueAt, ...row }) => ({
      ...row,
      dueIn: dueAt - Date.now(),
    }));
  }
}

const idOf = ({ key, id }: Pick<RowVersion, 'key' | 'id'>) => `${key} ${id}`;
