import type { Database } from './database.js';
import { MONGODB } from './mongodb/index.js';
import { MYSQL_DATABASES } from './mysql/index.js';
import { POSTGRES } from './postgres/index.js';

/** The transaction cases run on each of these, with each of its libraries. */
export const DATABASES: Database[] = [POSTGRES, ...MYSQL_DATABASES, MONGODB];
