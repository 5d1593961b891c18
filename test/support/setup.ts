import 'reflect-metadata';
import { afterAll, afterEach } from '@jest/globals';
import { Logger } from '@nestjs/common';
import { cleanUp, logger, logs } from './tools.js';
import { stopPrograms } from './servers/process.js';

Logger.overrideLogger(logger);

afterEach(async () => {
  await cleanUp();
  logs.length = 0;
});
afterAll(stopPrograms);
