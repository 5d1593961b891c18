import type { Database } from './database.js';
import { mongodb } from './mongodb.js';
import { mysql } from './mysql.js';
import { postgres } from './postgres.js';

/** Each name is a mode of `npm run chaos`. */
export const DATABASES: Record<string, Database> = { postgres, mysql, mongodb };
