# The two instances that every deployment extends.
services:
  app-1:
    build: &build
      context: ../..
      dockerfile: sample/deploy/Dockerfile
    ports: ['127.0.0.1:3001:3000']
  app-2:
    build: *build
    ports: ['127.0.0.1:3002:3000']
