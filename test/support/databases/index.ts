import type { Database } from './database.js';
import { POSTGRES } from './postgres/index.js';

/** The transaction cases run on each of these, with each of its libraries. */
export const DATABASES: Database[] = [POSTGRES];
