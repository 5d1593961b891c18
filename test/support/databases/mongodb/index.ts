import { MongoClient } from 'mongodb';
import { MongoClient as MongoClient6 } from 'mongodb6';
import { MONGOD } from '../../servers/mongodb.js';
import type { Database } from '../database.js';
import { driverLibrary } from './driver.js';
import { mongooseLibrary } from './mongoose.js';
import { startMongoServer } from './server.js';

export const MONGODB = {
  name: 'MongoDB',
  programs: [MONGOD],
  // The nearest name for the snapshot that every transaction reads from.
  isolationLevels: ['REPEATABLE READ'],
  libraries: [
    driverLibrary('mongodb 7', MongoClient),
    driverLibrary('mongodb 6', MongoClient6 as unknown as typeof MongoClient),
    mongooseLibrary,
  ],
  start: startMongoServer,
} satisfies Database;
