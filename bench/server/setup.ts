/** How the one small app is put together. */
export interface Setup {
  readonly adapter: string;
  /** `interceptor` is an empty global one. */
  readonly library: 'none' | 'interceptor' | 'this' | 'peer';
  readonly store?: string;
  /** Without Nest. */
  readonly isPlain?: boolean;
}

export interface Launch extends Setup {
  readonly port: number;
  readonly url?: string;
}
