export type { ForgetOptions, ListOptions, ResolveOptions } from './options.js';
