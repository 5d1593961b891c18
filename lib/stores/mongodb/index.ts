export { MongoStore, type MongoDatabase, type MongoStoreOptions } from './mongo.store.js';
