import type { CallContext } from '../options/options.js';

/** Stands in for Nest's `ExecutionContext`, so that one set of options serves routes with Nest and without. */
export class PlainContext implements CallContext {
  constructor(
    private readonly request: object,
    private readonly response: object,
  ) {}

  getType(): string {
    return 'http';
  }

  getArgByIndex<T>(index: number): T {
    return [this.request, this.response][index] as T;
  }

  switchToHttp(): this {
    return this;
  }

  getRequest<T>(): T {
    return this.request as T;
  }

  getResponse<T>(): T {
    return this.response as T;
  }
}
